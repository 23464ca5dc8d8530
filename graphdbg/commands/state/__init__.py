"""What commands act on."""
