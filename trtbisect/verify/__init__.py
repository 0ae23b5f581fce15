"""Does a candidate pass? Asked of the emulator, an engine or the user's command."""
