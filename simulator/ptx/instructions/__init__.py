"""What each instruction does. A module lists its own in `TABLE`, and `table.py` joins the lists."""
