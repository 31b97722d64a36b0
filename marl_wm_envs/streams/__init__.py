"""Tasks in sequence: the stream, the named streams, and the measures of transfer."""
