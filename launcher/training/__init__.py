"""What runs inside a rank: the loop, its schedule, checkpoints and tracking."""
