"""Records as bytes: decoding events and encoding predictions."""
