"""A folder that behaves as a bucket does, for URLs like store:///tmp/folder."""

import fsspec
from fsspec.implementations.local import LocalFileSystem


class ObjectStore(LocalFileSystem):
    """A file is written whole. It cannot be appended to or renamed, and it has no lock."""

    protocol = "store"
    cachable = False
    before_change = staticmethod(lambda path: None)

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(str(path).removeprefix("store://"))

    def _open(self, path, mode="rb", **options):
        assert mode in ("rb", "wb")
        if mode == "wb":
            self.before_change(path)
        return super()._open(path, mode, **options)

    def put_file(self, local, remote, **options):
        self.before_change(remote)
        super().put_file(local, remote, **options)

    def rm_file(self, path):
        self.before_change(path)
        super().rm_file(path)

    def mv(self, *paths, **options):
        raise NotImplementedError


fsspec.register_implementation("store", ObjectStore, clobber=True)
