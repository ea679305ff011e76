"""dp and fsdp, on FSDP2."""
