"""What a run stores: the typed, versioned result and its folder."""
