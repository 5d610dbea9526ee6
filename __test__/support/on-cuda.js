// Preloaded into every process of a test run, it makes the tests' own tensors and models use the GPU.
import { setDefaultDevice } from '../../dist/tensor/device.js';

setDefaultDevice('cuda');
