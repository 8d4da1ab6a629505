"""What keeps a DataLoader's stream of samples the same when its settings change."""
