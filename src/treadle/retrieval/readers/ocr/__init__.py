"""OCR: the text in scanned pages, photos and screenshots."""
