"""Styled lines with links, which every front end can show."""
