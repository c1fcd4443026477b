# For RHEL 9 and its relatives, with the CRB and EPEL repositories, and for Fedora:
#
#   git archive --prefix=stagefs-0.1.0/ -o stagefs-0.1.0.tar.gz HEAD
#   rpmbuild -tb stagefs-0.1.0.tar.gz [--without remote] [--without archive]
%bcond_without remote
%bcond_without archive

Name:           stagefs
Version:        0.1.0
Release:        1%{?dist}
Summary:        FUSE filesystem that keeps a job's files on its compute node
License:        Unspecified
Source0:        %{name}-%{version}.tar.gz

BuildRequires:  gcc
BuildRequires:  meson >= 0.61
BuildRequires:  scdoc
BuildRequires:  pkgconfig(cmocka)
BuildRequires:  pkgconfig(fuse3) >= 3.10
BuildRequires:  pkgconfig(jansson)
BuildRequires:  pkgconfig(lmdb)
Requires:       fuse3

# These libraries are loaded on first use, so rpm does not find them by itself.
%if %{with remote}
BuildRequires:  pkgconfig(expat)
BuildRequires:  pkgconfig(libcrypto)
BuildRequires:  pkgconfig(libcurl)
Recommends:     expat libcurl openssl-libs
%endif
%if %{with archive}
BuildRequires:  pkgconfig(libarchive)
Recommends:     libarchive
%endif
Suggests:       python3-matplotlib

%description
stagefs is mounted over a job's working directory. It fetches inputs when they
are first read, keeps scratch files in the node's memory, and flushes only what
survives to the shared filesystem, a WebDAV server or an S3 bucket.

%prep
%setup -q

%build
%{?set_build_flags}
meson setup build --buildtype=plain --prefix=%{_prefix} --sysconfdir=%{_sysconfdir} \
    --sbindir=%{_sbindir} -Dauto_features=enabled \
    %{!?with_remote:-Dremote=disabled} %{!?with_archive:-Darchive=disabled}
meson compile -C build

%install
meson install -C build --destdir %{buildroot}
install -D -m 644 packaging/stagefs.conf %{buildroot}%{_sysconfdir}/stagefs.conf

%check
meson test -C build --print-errorlogs

%files
%doc README.md docs
%config(noreplace) %{_sysconfdir}/stagefs.conf
%{_bindir}/stagefs*
%{_sbindir}/mount.stagefs
%{_sbindir}/umount.fuse.stagefs
%{_prefix}/lib/systemd/system/stagefs@.service
%{_datadir}/bash-completion/completions/stagefs
%{_datadir}/stagefs/
%{_mandir}/man[158]/*stagefs*
