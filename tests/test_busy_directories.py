"""A directory that keeps getting new names is listed ahead, instead of asked about each."""

from harness import populate, wait_until


def test_new_names_stop_costing_lookups_and_tasks_still_see_news(mount, origin):
    populate(origin, {"out/old": ""})
    mounted = mount(ttl="1h", flush_delay="1h")
    (mounted / "job").mkdir()

    def lookups_for_more(names=iter(range(10**6))):
        before = mounted.sent()["getattr"]
        for _ in range(20):
            (mounted / "job/draft").touch()
            (mounted / "job/draft").rename(mounted / f"out/{next(names)}")
        return mounted.sent()["getattr"] - before

    wait_until(lambda: lookups_for_more() == 0, "the listing")
    populate(origin, {"out/new": "news"})
    assert mounted.exec("cat out/new").stdout == "news"


def test_a_large_directory_is_not_listed_for_a_few_names(mount, origin):
    populate(origin, {f"out/{number}": "" for number in range(5000)})
    mounted = mount(ttl="1h", flush_delay="1h")
    for number in range(20):
        (mounted / f"out/new{number}").touch()
    mounted.sync()
    assert mounted.sent()["readdir"] == 0
