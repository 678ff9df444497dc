"""What a run keeps: its folder, its lease, its identity, its results and its model."""
