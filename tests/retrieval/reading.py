"""Making small files, and reading them."""

from treadle import SimpleDirectoryReader


def pdf(*pages, trailer="", annotations=""):
    """A PDF with these lines, or this drawing, on each page."""
    kids = " ".join(f"{4 + 2 * n} 0 R" for n in range(len(pages)))
    objects = [
        "<< /Type /Catalog /Pages 2 0 R >>",
        f"<< /Type /Pages /Kids [{kids}] /Count {len(pages)} >>",
        "<< /Type /Font /Subtype /Type1 /BaseFont /Helvetica >>",
    ]
    for lines in pages:
        body = "BT /F1 12 Tf 14 TL 50 700 Td " + " ".join(f"({x}) Tj T*" for x in lines) + " ET"
        body = lines if isinstance(lines, str) else body
        objects += [
            f"<< /Type /Page /Parent 2 0 R /MediaBox [0 0 612 792] /Annots [{annotations}] "
            f"/Resources << /Font << /F1 3 0 R >> >> /Contents {len(objects) + 2} 0 R >>",
            f"<< /Length {len(body)} >>\nstream\n{body}\nendstream",
        ]
    text = "".join(f"{n} 0 obj\n{item}\nendobj\n" for n, item in enumerate(objects, 1))
    return f"%PDF-1.4\n{text}trailer\n<< /Root 1 0 R {trailer} >>\n%%EOF".encode()


def load(path, content=None):
    if content is not None:
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    return SimpleDirectoryReader(input_files=[path]).load_data()
