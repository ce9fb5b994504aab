"""The wire format: AdmissionReviews in and out."""
