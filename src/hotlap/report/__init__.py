"""Tables, charts and reports, drawn from a result alone."""
