import { homedir } from 'node:os';
import { join } from 'node:path';

/** Where scripts/install-launchers puts Open MPI, MPICH and torchrun for the tests. */
export const MPI_HOME = join(process.env.XDG_CACHE_HOME ?? join(homedir(), '.cache'), 'shardline', 'mpi');
