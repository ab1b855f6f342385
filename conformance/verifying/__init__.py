"""`verify`: a kernel's float64 shadows against the user's plain reference."""
