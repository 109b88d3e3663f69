"""`fewshift label`: a local app in which the model learns as the user labels."""
