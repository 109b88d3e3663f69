"""Words and pages: the report, the scores page, and the front end for labelling."""
