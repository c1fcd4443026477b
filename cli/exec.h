/* stagefs-bash and stagefs-rm: single programs, for engines that cannot name one with arguments. */
#pragma once

/* Runs `program` with the arguments in `argv`, as `stagefs exec` would. */
int exec_alias(char *program, char **argv);
