"""Other projects' file formats: tfdbg's dumps, event files and their protocol buffers."""
