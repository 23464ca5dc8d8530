"""What graphdbg shares with the program that it runs in: terminal, streams and signals."""
