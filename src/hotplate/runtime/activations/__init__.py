"""What a pass needs of the device's memory, and what happens when that is short."""
