"""What a report shows of a simulated kernel: its lines with their costs, and who stored its outputs."""
