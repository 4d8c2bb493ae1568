"""One file per kind of stage. Importing one loads its settings only, never torch."""
