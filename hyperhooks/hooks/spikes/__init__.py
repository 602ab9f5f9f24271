"""Keeps a ring of recent steps, and writes it out when the loss or the gradient norm spikes."""
