import { join } from 'node:path';
import { CACHE } from './shell.js';

/** Where scripts/install-launchers puts Open MPI, MPICH and torchrun for the tests. */
export const MPI_HOME = join(CACHE, 'mpi');
