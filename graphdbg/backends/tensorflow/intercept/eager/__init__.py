"""Steps of eager ops, which an op callback reports one by one."""
