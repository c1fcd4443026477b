# For RHEL 9 and its relatives, with the CRB and EPEL repositories, and for Fedora:
#
#   git archive --prefix=stagefs-0.1.0/ -o stagefs-0.1.0.tar.gz HEAD
#   rpmbuild -tb stagefs-0.1.0.tar.gz [--without remote] [--without archive] [--without slurm]
%bcond_without remote
%bcond_without archive
%bcond_without slurm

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
Recommends:     python3
Suggests:       python3-matplotlib

%description
stagefs is mounted over a job's working directory. It fetches inputs when they
are first read, keeps scratch files in the node's memory, and flushes only what
survives to the shared filesystem, a WebDAV server or an S3 bucket.

%if %{with slurm}
%package slurm
Summary:        Slurm plugin that gives a job a stagefs mount on each node
BuildRequires:  slurm-devel
Requires:       %{name}%{?_isa} = %{version}-%{release}
Requires:       slurm

%description slurm
This SPANK plugin adds the option --stagefs to sbatch, salloc and srun. Install
it on login and compute nodes. It works only with the major release of Slurm
that it was built for.
%endif

%prep
%setup -q

%build
%{?set_build_flags}
meson setup build --buildtype=plain --prefix=%{_prefix} --sysconfdir=%{_sysconfdir} \
    --sbindir=%{_sbindir} --libdir=%{_libdir} -Dauto_features=enabled \
    %{!?with_remote:-Dremote=disabled} %{!?with_archive:-Darchive=disabled} \
    %{!?with_slurm:-Dslurm=disabled}
meson compile -C build

%install
meson install -C build --destdir %{buildroot}
install -D -m 644 packaging/stagefs.conf %{buildroot}%{_sysconfdir}/stagefs.conf
%if %{with slurm}
mkdir -p %{buildroot}%{_sysconfdir}/slurm/plugstack.conf.d
mv %{buildroot}%{_datadir}/stagefs-slurm/stagefs.conf %{buildroot}%{_sysconfdir}/slurm/plugstack.conf.d
%endif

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
%{_mandir}/man[15]/stagefs*
%{_mandir}/man8/mount.stagefs.8*

%if %{with slurm}
%files slurm
%dir %{_sysconfdir}/slurm/plugstack.conf.d
%config(noreplace) %{_sysconfdir}/slurm/plugstack.conf.d/stagefs.conf
%{_libdir}/stagefs/
%{_mandir}/man8/spank_stagefs.8*
%endif
