"""Plain records: graphs, nodes, stack frames, runs and tensor records."""
