"""The file in which a run is saved as it goes."""
