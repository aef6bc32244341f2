import pytest


@pytest.fixture
def written(tmp_path):
    """The path of a file with these bytes, or with this PIL image. Its name tells nothing."""

    def write(content, kind="PNG", **options):
        path = tmp_path / "my photo.jpg"
        if isinstance(content, bytes):
            path.write_bytes(content)
        else:
            content.save(path, kind, **options)
        return path

    return write
