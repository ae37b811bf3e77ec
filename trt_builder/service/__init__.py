"""What every UI calls: jobs, listing, verify and the doctor."""
