"""Reading a shared codebook: attention, exact nearest-code lookup and the VQ losses."""
