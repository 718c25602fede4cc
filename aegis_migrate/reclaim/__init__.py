"""After the drop: gets the old ciphertext out of the tables' files and the statistics."""
