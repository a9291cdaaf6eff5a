"""Plain C as a host: functions in the convention of the generated header, for a library that needs no Python."""
