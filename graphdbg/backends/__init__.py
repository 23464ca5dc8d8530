"""One protocol, and an adapter for each framework. An adapter is imported only when needed."""
