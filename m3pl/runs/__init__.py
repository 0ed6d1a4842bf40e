"""What a run leaves on disk: its folder, its checkpoints, and the lineage's files."""
