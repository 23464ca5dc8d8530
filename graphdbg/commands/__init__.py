"""The commands of the prompt. A handler returns a page or a way to go on, and never prints."""
