spank_stagefs(8)

# NAME

spank_stagefs - give a Slurm job a stagefs mount on each of its nodes

# SYNOPSIS

*sbatch*|*salloc*|*srun* *--stagefs*[=_DIR_] [_options_] ...

In _plugstack.conf_:

*optional* _PATH_*/spank_stagefs.so* [_SETTING_=_VALUE_...] [*--*_OPTION_=_VALUE_...]

# DESCRIPTION

The job gets one mount over _DIR_ on each node. Its script and all its steps
share it, and no other job sees it. A step sees what the script and earlier
steps wrote on any node, and the script sees what a step wrote once *srun* has
returned.

Each task's changes are flushed when it ends, and all of the job's when the
script ends. If that fails, the task or the script says why on its stderr and
exits 75, so the job ends as FAILED and releases no *afterok* job. The epilog
flushes what is left and unmounts.

# OPTIONS

*--stagefs*[=_DIR_]
	The directory, by default the current one. You must be able to write to it. The
	option is for a whole job: its steps need none, and cannot add one.

*--stagefs-rules*=_FILE_, *--stagefs-profile*=_NAME_
	Rules for the mount. See *stagefs-rules*(5).

# SETTINGS

*stall-timeout*=_D_
	A flush within the job fails once the origin has taken nothing for this long
	(*2m*). One that advances may use the rest of the job's time.

*epilog-timeout*=_D_
	The epilog holds the node for this long at most (*30s*). The flush then goes on
	in the background. Keep it below Slurm's *PrologEpilogTimeout*.

*program*=_PATH_
	Where *stagefs* is. The default is where it was installed.

*srun*=_PATH_
	Where *srun* is, for the last step of a job on several nodes. The default is to
	search the job's *PATH*.

Every other word is one of the MOUNT OPTIONS of *stagefs*(1), and overrides
*stagefs.conf*(5).

Restart *slurmd* after adding the plugin. Build it again for each major release
of Slurm.

# FILES

_/run/stagefs-jobs/JOB.NODE_
	Links to the job's directory and state, from its prolog to its epilog.

# SEE ALSO

*stagefs*(1), *spank*(8), *sbatch*(1)
