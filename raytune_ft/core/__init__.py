"""What every layer shares: errors, settings, plug-ins, digests and pools."""
