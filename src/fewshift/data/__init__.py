"""From what users have on disk to the streams that methods train on."""
