import os


def contents(folder, but=None):
    """Every file's bytes, every link's target, and None for every folder."""
    found = {}
    for parent, folders, files in os.walk(folder):
        for path in (os.path.join(parent, name) for name in folders + files):
            if (name := os.path.relpath(path, folder)).split(os.sep)[0] == but:
                continue
            if os.path.islink(path) or os.path.isdir(path):
                found[name] = os.readlink(path) if os.path.islink(path) else None
            else:
                with open(path, "rb") as file:
                    found[name] = file.read()
    return found
