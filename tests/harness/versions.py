"""What a file under its real name at the origin may hold while a flush is under way."""


def is_whole(data, versions):
    """One of its versions; or one with bytes, extended in place part of the way to another."""
    return data in versions or (any(old and data.startswith(old) for old in versions)
                                and any(new.startswith(data) for new in versions))
