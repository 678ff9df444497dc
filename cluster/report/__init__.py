"""`report.html`: one offline file of figures and tables."""
