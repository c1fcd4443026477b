"""Scripts (see people.py) that must go alike with and without stagefs, on any origin with ACLs.
Each is (what root prepares at the origin's server, the steps). The steps name no ACL."""

DENIED = """
    mkdir -m 777 d unlisted unsearched unwritten
    for dir in d unlisted unsearched unwritten; do echo old >$dir/f; chmod 666 $dir/f; done
    echo old >d/readable; chmod 666 d/readable; printf '#!/bin/sh\\necho ran\\n' >d/program
    chmod 755 d/program
    setfacl -m u:eve:- d/f; setfacl -m u:eve:r d/readable d/program; setfacl -m u:eve:x unlisted
    setfacl -m u:eve:- unsearched; setfacl -m u:eve:rx unwritten
    mkdir -m 777 heirs; setfacl -d -m u:eve:- heirs
    echo old >d/not-team; chmod 666 d/not-team; setfacl -m g:team:- d/not-team
"""

SHARED = {
    "denied": (DENIED, """
        eve! cat d/f
        ann: cat d/f d/readable unsearched/f; ls unlisted unsearched unwritten; d/program
        eve! cat d/f
        eve! d/program 2>/dev/null
        eve: cat d/readable unlisted/f unwritten/f d/not-team
        bob! cat d/not-team
        eve! echo new >>d/readable
        eve! truncate -s 0 d/readable
        eve! touch d/readable
        eve! ls unlisted
        eve! cat unsearched/f
        eve! stat -c %s unsearched/f
        eve! rm -f unwritten/f
        eve! mv unwritten/f d/taken
        eve! mv d/readable unwritten/f
        eve! mkdir unwritten/sub
        eve! echo new >unwritten/new
        eve! ln -s f unwritten/new
    """),
    "denied and unflushed": (DENIED, """
        ann: echo new >d/f; echo new >unsearched/new; mkdir unsearched/sub
        eve! cat d/f
        eve! cat unsearched/new
        eve! ls unsearched/sub
        ann: mv d/f d/g; echo newer >d/g
        eve! cat d/g
        ann: echo new >heirs/f; mkdir heirs/sub; echo new >heirs/sub/f
        eve! cat heirs/f
        eve! cat heirs/sub/f
        bob: cat heirs/f heirs/sub/f d/g
        ann: echo new >d/open; cat d/open
        eve: cat d/open
        ann: mv d/open unsearched/
        eve! cat unsearched/open
    """),
    "just granted": ("""
        mkdir -p d/sub e; echo old | tee f g h d/sub/f e/f >/dev/null; chown -R ann:ann .
        chmod 600 f g; chmod 640 h; chmod 700 d e
    """, """
        ann: stat -c %a d/sub/f; chmod 644 f; chmod 666 g; chgrp team h; chmod 755 d; chmod 777 e
        bob: cat f h; echo more >>g
        bob: cat d/sub/f
        bob: ls e; echo new >e/g; rm -f e/f
        ann: chmod 600 f; chmod 700 d
        bob! cat f
        bob! cat d/sub/f
    """),
    "turns": ("mkdir -m 2775 d; chgrp team d; mkdir -m 1777 sticky", """
        ann: umask 002; mkdir d/sub; echo 1 >d/sub/f; echo 1 >sticky/f
        bob: echo 2 >>d/sub/f; echo 2 >d/sub/g
        eve! echo 3 >>d/sub/f
        ann: mv d/sub/g d/g; chmod 750 d/sub
        bob! echo 4 >d/sub/h
        bob: echo 4 >d/sub/f; chmod 600 d/g
        ann! cat d/g
        ann: rm -f d/g; chmod 770 d/sub
        bob: mv d/sub d/moved; ln d/moved/f d/link
        bob! rm -f sticky/f
        ann: chgrp team sticky/f; chmod 660 sticky/f
        bob: echo 5 >sticky/f
        ann: chmod 600 sticky/f; mv sticky/f d/moved/last
        bob: mkdir d/bobs; echo 6 >d/bobs/f; rm -r d/bobs; mkdir d/again
        ann: rmdir d/again; mkdir -m 700 d/again
        bob: echo 7 >d/name
        ann: rm -f d/name; echo 8 >d/name
        bob: echo 9 >d/other; mv -f d/other d/name
        ann: stat -c '%n %U %G %a' d/* d/moved/*; cat d/link d/name
    """),
}

# All steps are ann's.
PRIVATE = {
    "granted": ("""
        mkdir -m 700 d; echo old | tee d/read d/write d/team d/neither d/doomed >/dev/null
        printf '#!/bin/sh\\necho ran\\n' >d/program; chmod 600 d/*; chown -R bob:bob d
        setfacl -m u:ann:rwx d; setfacl -m u:ann:r d/read; setfacl -m u:ann:rw d/write
        setfacl -m g:team:rw d/team; setfacl -m u:ann:rx d/program
    """, """
        ann: ls d; cat d/read d/write d/team; d/program
        ann: test -r d/read; test -w d/write; test -x d/program; test -w d
        ann! test -w d/read
        ann! cat d/neither
        ann! echo new >d/read
        ann: echo new >d/write; echo more >>d/team; touch d/team
        ann! chmod 666 d/write
        ann: mkdir d/sub; echo new >d/sub/f; rm -f d/doomed; mv d/read d/moved
        ann: cat d/moved d/write d/team
    """),
    "denied": (DENIED.replace("eve", "ann"), """
        ann! cat d/f
        ann! test -r d/f
        ann! d/program
        ann! cat d/not-team
        ann! cat d/f d/not-team
        ann! echo new >>d/readable
        ann! touch d/readable
        ann! ls unlisted
        ann! cat unsearched/f
        ann! rm -f unwritten/f
        ann! mkdir unwritten/sub
        ann: cat d/readable unlisted/f unwritten/f
    """),
    "inherited": ("""
        mkdir -m 2770 d; chgrp team d; setfacl -d -m g:team:rwx,u:eve:rx,o::- d
        mkdir -m 777 plain
    """, """
        ann: umask 077; echo 1 >d/f; mkdir -p d/a/b; echo 2 >d/a/b/f; : >d/a/empty; mkfifo d/p
        ann: echo again >d/f; echo more >>d/a/b/f
        ann: umask 0; echo 3 >d/open; ln -s f d/l
        ann: umask 027; echo 4 >plain/f; mkdir plain/sub; echo 5 >plain/sub/f
        ann: echo 6 >d/closed; chmod 600 d/closed
    """),
    "kept": ("""
        mkdir -m 777 d e; cd d; echo old | tee a b c replaced shut >/dev/null; chown ann:ann *
        setfacl -m u:bob:rw,u:eve:- *
    """, """
        ann: echo new >d/a; mv d/b e/b; echo new >e/b; echo more >>d/c
        ann: echo new >d/new; mv d/new d/replaced
        ann: echo newer >d/a; cat d/a e/b d/c
    """),
    "modes": ("""
        mkdir -m 1777 sticky; mkdir -m 777 open open/theirs.d; mkdir -m 755 closed open/closed.d
        mkdir -m 700 secret; mkdir -m 744 listed; mkdir -m 770 team; chgrp team team
        echo old | tee {sticky,open,closed,secret,listed,team}/f open/{rw,none,wo} >/dev/null
        chmod 666 open/rw sticky/f; chmod 600 open/none; chmod 622 open/wo
        printf '#!/bin/sh\\necho ran\\n' >open/program; chmod 744 open/program
        chown -R bob sticky open closed secret listed team
    """, """
        ann: echo 1 >open/mine; chmod 400 open/mine; cat open/mine
        ann! echo 2 >open/mine
        ann! truncate -s 0 open/mine
        ann! test -w open/mine
        ann: touch open/mine; touch -d '2001-01-01 00:00' open/mine; chmod 200 open/mine
        ann! cat open/mine
        ann! exec 3<>open/mine
        ann: chmod 644 open/mine; chgrp team open/mine; chown ann open/mine
        ann! chgrp eve open/mine
        ann! chown bob open/mine
        ann: chmod 6755 open/mine; stat -c %a open/mine; chgrp ann open/mine; stat -c %a open/mine
        ann: chmod 6755 open/mine; echo 3 >>open/mine; stat -c %a open/mine
        ann: umask 777; echo 4 >open/unreadable
        ann: printf '#!/bin/sh\\necho ran\\n' >open/own
        ann! open/own
        ann! test -x open/own
        ann: chmod 700 open/own; open/own
        ann! open/program
        ann! chmod 777 open/rw
        ann! chgrp team open/rw
        ann! touch -d '2001-01-01 00:00' open/rw
        ann: touch open/rw; truncate -s 2 open/rw; echo more >>open/wo
        ann! touch open/f
        ann! cat open/none
        ann! cat open/wo
        ann! rm -f sticky/f
        ann! mv sticky/f sticky/g
        ann! echo 5 >sticky/mine; mv -f sticky/mine sticky/f
        ann: rm sticky/mine; rm -f open/none; mv open/theirs.d team/
        ann: mv open/closed.d open/renamed.d
        ann! mv open/renamed.d team/
        ann! echo 6 >closed/new
        ann! rm -f closed/f
        ann! ln open/mine closed/link
        ann! ln open/f open/link
        ann! cd secret
        ann! ls secret
        ann! cat secret/f
        ann! cat listed/f
        ann: echo listed/*; echo 7 >team/new
        ann: mkdir open/d; echo 8 >open/d/f; cat open/d/f; chmod 600 open/d
        ann! cat open/d/unknown
        ann: chmod 500 open/d; cat open/d/f
        ann! rm -f open/d/f
        ann: chmod 300 open/d; echo 9 >open/d/g
        ann! ls open/d
    """),
}
