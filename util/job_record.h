/* What a node keeps about a Slurm job that has asked for a mount: the directory JOB.NODE in
 * JOB_RECORDS, from the prolog to the epilog. The plugin in spank/ and cli/slurm*.c share it. Only
 * root can change its names.
 */
#pragma once

#define JOB_RECORDS "/run/stagefs-jobs"

/* Its names. A process holds an fcntl() lock on the first until the mount is made or has failed. */
#define RECORD_STARTING "starting"
#define RECORD_MESSAGES "messages"   /* of that process */
#define RECORD_DIRECTORY "directory" /* links to what the mount is to cover, */
#define RECORD_STATE "state"         /* to its state, */
#define RECORD_MOUNT "mount"         /* and to the mount in that state; made last */
/* The job's user writes these. */
#define RECORD_OUTPUT "output"       /* the path of the batch script's stderr */
#define RECORD_FAILED "failed"       /* not empty once the user has been told of a failed flush */
#define RECORD_CONFLICTS "conflicts" /* not empty once a barrier has reported one */

/* The plugin runs stagefs under this name. */
#define JOB_PROGRAM "stagefs-slurm"

/* In the environment of a job's steps. */
#define JOB_OUTPUT_VARIABLE "STAGEFS_JOB_OUTPUT"
/* Marks the step in which each node makes the job's last barrier. */
#define JOB_LAST_STEP_VARIABLE "STAGEFS_JOB_LAST_STEP"
