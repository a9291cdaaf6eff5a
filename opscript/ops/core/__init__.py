"""How operators are declared, found, called and staged."""
