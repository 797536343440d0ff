"""Starting an engine: finding the devices, planning their memory and loading the models."""
