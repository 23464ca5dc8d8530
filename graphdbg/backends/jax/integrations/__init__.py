"""What graphdbg knows of the libraries on top of JAX."""
