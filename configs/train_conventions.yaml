# The shipped network's last stage. No training set shows both conventions on one film, so the first stage learns to
# tell them by age: it includes the area behind the heart in children, and never in adults. Here each set gets the
# other's convention from a teacher that knows only that one. Models are folders under the working folder.
network:
  _target_: medtta.TIGUNetPlusPlus
  encoder: convnext_atto
  channels: [32, 40, 64, 96]
  out_channels: 5
start: reference                        # A bundle of the same network, whose weights training starts from
classes: {lung: 4, right lung: 0.3, left lung: 0.3, heart: 1, lung including behind the heart: 2}
sets:
  - images: wingspan/images
    repeats: 1.6
    teachers: [child_teacher]           # Each labels those of its classes that are still unlabelled
    labels:
      lung: {masks: wingspan/masks, exclude: wingspan/heart}
      right lung: {masks: wingspan/right_lung, exclude: wingspan/heart}
      left lung: {masks: wingspan/left_lung, exclude: wingspan/heart}
      heart: {masks: wingspan/heart}
  - images: guangzhou/images
    repeats: 0.55
    teachers: [adult_teacher]
    labels:
      lung: {masks: guangzhou/masks, ignore: guangzhou/ignore}
      lung including behind the heart: {masks: guangzhou/masks}
  - images: nih/images
    repeats: 0.8
    teachers: [child_teacher, reference]
size: 256
epochs: 4
learning_rate: 0.002
pretrained_learning_rate: 0.0002
itta_epochs: 1
itta_share: 0.04
itta_learning_rate: 0.000003
validation_share: 0.05
