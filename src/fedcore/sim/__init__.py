"""The port with a virtual clock, and the devices and clients behind it."""
