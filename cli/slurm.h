/* stagefs-slurm EVENT: what the Slurm plugin (spank/) has stagefs do. util/job_record.h describes
 * what they share.
 */
#pragma once

/* `argv[1]` is the event. Returns the exit status. */
int slurm_main(int argc, char **argv);

/* As root, in cli/slurm_node.c. Neither waits for the origin without a limit. */
int slurm_prolog(int argc, char **argv);
int slurm_epilog(int argc, char **argv);

/* As the job's user, in cli/slurm_task.c. */

/* Is the parent of a task, and ends as that did once its files are flushed. */
int slurm_watch(int argc, char **argv);
/* Before srun or sbatch starts something that may run on another node. */
int slurm_launch(int argc, char **argv);
/* After that has ended. */
int slurm_return(int argc, char **argv);
